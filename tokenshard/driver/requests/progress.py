"""Running totals of a request, so that no step has to visit all its choices."""

from collections.abc import Iterator


class Progress:
    """Written under the request's lock."""

    def __init__(self, choices: int, max_mask_bytes: int) -> None:
        self.unfinished = choices
        self.tokens = 0
        self.mask_bytes, self._max_mask_bytes = 0, max_mask_bytes
        self.overflow: str | None = None  # why there is no room for the request's next outputs
        self.changes = 0
        self._last_change: dict[int, int] = {}  # by choice, with the most recent last

    def note_change(self, choice: int) -> None:
        self.changes += 1
        self._last_change.pop(choice, None)
        self._last_change[choice] = self.changes

    def changed_since(self, changes: int) -> Iterator[int]:
        for choice, change in reversed(self._last_change.items()):
            if change <= changes:
                return
            yield choice

    def count_masks(self, size: int) -> None:
        self.mask_bytes += size
        if self.mask_bytes > self._max_mask_bytes:
            self._note_overflow("sampling masks", "narrow them with top_k")

    def count_routes(self, size: int) -> None:
        """Routes share the masks' room, since they too grow with an output that may stop early."""
        self.mask_bytes += size
        if self.mask_bytes > self._max_mask_bytes:
            self._note_overflow("routed experts", "raise routed_experts_prompt_start")

    def _note_overflow(self, what: str, remedy: str) -> None:
        if not self.overflow:
            self.overflow = (
                f"the {what} have outgrown the {self._max_mask_bytes:,} bytes that "
                f"max_output_bytes leaves for them; {remedy} or ask for fewer tokens"
            )
