"""One progress bar for all the stages of a selection."""

from collections.abc import Callable
from contextlib import ExitStack

from tqdm.auto import tqdm

from ..data.streams import progress_bar
from ..support.forecast import pacing

Step = Callable[[int], None]  # to call with the number of a stage's steps that were just done


class Progress:
    """A bar that counts percent, as the stages' sizes are known only once the data is read."""

    def __init__(self, shown: bool | None) -> None:
        self._bar: tqdm[object] = progress_bar("Select", 100, shown, unit="%")
        self._percent = 0
        self._stage = ExitStack()  # holds the present stage's loop open

    def stage(self, until: int, steps: int | None) -> Step:
        """Begin a stage that ends at `until` percent, or with no number of `steps` nears it."""
        start = self._percent
        done = 0
        self._stage.close()
        loop = self._stage.enter_context(pacing(steps or 0))

        def step(count: int) -> None:
            nonlocal done
            done += count
            loop.at(done)
            share = min(1, done / steps) if steps else done / (done + 10_000)
            self.reach(start + int(share * (until - start)))

        return step

    def close(self) -> None:
        """Leave the bar where it is."""
        self._stage.close()
        self._bar.close()

    def reach(self, percent: int) -> None:
        """Move the bar on to `percent`, and never back."""
        if percent > self._percent:
            self._bar.update(percent - self._percent)
            self._percent = percent
