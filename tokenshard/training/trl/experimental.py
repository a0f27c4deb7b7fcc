"""The trainers of `trl.experimental` that need little more than a plug."""

from typing import Any

from trl.experimental import (
    async_distillation,
    gmpo,
    gold,
    iw_opd,
    sdft,
    sdpo,
    server_distillation,
)

from tokenshard.api.errors import ConfigError
from tokenshard.training.trl.asynchronous import AsyncPlug
from tokenshard.training.trl.plug import MultiTurnPlug, Plug
from tokenshard.training.trl.trainers import GRPOTrainer


class SelfTaughtPlug(Plug):
    """For trainers whose teacher can be the policy, on the server that generates."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.args.use_teacher_server:
            self.teacher_client = self._client  # Only this client asks for the policy's adapter.

    def _replacements(self) -> dict[str, Any]:
        replacements = super()._replacements()

        def generation(**settings: Any) -> Any:
            if self.args.use_teacher_server and settings["enable_sleep_mode"]:
                raise ConfigError("with use_teacher_server, the server cannot sleep in training")
            return replacements["VLLMGeneration"](**settings)

        return replacements | {"VLLMGeneration": generation}


class AsyncDistillationTrainer(AsyncPlug, async_distillation.AsyncDistillationTrainer):
    pass


class GMPOTrainer(GRPOTrainer, gmpo.GMPOTrainer):
    pass


class GOLDTrainer(Plug, gold.GOLDTrainer):
    pass


class IWOPDTrainer(Plug, iw_opd.IWOPDTrainer):
    pass


class SDFTTrainer(SelfTaughtPlug, sdft.SDFTTrainer):
    pass


class SDPOTrainer(SelfTaughtPlug, sdpo.SDPOTrainer):
    pass


class ServerDistillationTrainer(MultiTurnPlug, server_distillation.ServerDistillationTrainer):
    pass
