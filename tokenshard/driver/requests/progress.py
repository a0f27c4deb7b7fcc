"""Running totals of a request, so that no step has to visit all its choices."""

from collections.abc import Iterator


class Progress:
    """Written under the request's lock."""

    def __init__(self, choices: int, max_growing_bytes: int) -> None:
        self.unfinished = choices
        self.tokens = 0
        # Masks and routes grow with an output that may stop early, so they are counted as they
        # arrive, against the room that `max_output_bytes` leaves beside the scores.
        self.growing_bytes, self.max_growing_bytes = 0, max_growing_bytes
        self.route_bytes = 0  # the part of `growing_bytes` that is routes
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

    def describe_overflow(self) -> str:
        what, remedy = "sampling masks", "narrow them with top_k"
        if 2 * self.route_bytes > self.growing_bytes:
            what, remedy = "routed experts", "raise routed_experts_prompt_start"
        return (
            f"the {what} have outgrown the {self.max_growing_bytes:,} bytes that "
            f"max_output_bytes leaves for them; {remedy} or ask for fewer tokens"
        )
