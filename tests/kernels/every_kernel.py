"""The option `--every-kernel`: the run fails if a CUDA kernel escaped a stand-in for the hardware.

Each test reports what its kernels met, so this also works with several test processes.
"""

import pytest

PROPERTY = "kernels"
CHECKED, MULTIPLIES, MODELLED = "checked", "multiplies", "modelled"


class EveryKernel:
    def __init__(self):
        self._met = set()

    def pytest_runtest_logreport(self, report):
        self._met.update(map(tuple, dict(report.user_properties).get(PROPERTY, ())))

    def escapes(self):
        from tests.kernels.memory_checker import name_of
        from tests.kernels.workloads import declared_kernels

        for name in sorted(name_of(kernel.fn) for kernel in declared_kernels()):
            if (name, CHECKED) not in self._met:
                yield f"No test in tests/kernels ran {name}, so its accesses are unchecked."
            elif (name, MULTIPLIES) in self._met and (name, MODELLED) not in self._met:
                yield f"No test in tests/kernels ran {name} on tensor cores, in a half type."

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.OK and any(self.escapes()):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for escape in self.escapes():
            terminalreporter.write_line(escape, red=True)
