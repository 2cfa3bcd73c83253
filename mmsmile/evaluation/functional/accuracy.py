"""The accuracy of a few-shot classifier over episodes."""

from dataclasses import dataclass

from mmsmile.evaluation.functional.confidence_interval import estimate_mean


@dataclass(frozen=True)
class Accuracy:
    """The result of an episodic test.

    Attributes:
        episodes: The accuracy of each episode, in percent. There are at least two.
    """

    episodes: list[float]

    def compute_summary(self) -> dict[str, float]:
        """Aggregate the episodes.

        Returns:
            The mean as `accuracy`, and the half-width of its 95% confidence interval as `margin`.
        """
        estimate = estimate_mean(self.episodes)
        assert estimate is not None and estimate.half_width is not None
        return {"accuracy": estimate.mean, "margin": estimate.half_width}

    def format_table(self) -> str:
        """Format the summary for a terminal.

        Returns:
            One line with the mean, its confidence interval and the number of episodes.
        """
        text = "Accuracy {accuracy:.2f} ± {margin:.2f}".format(**self.compute_summary())
        return f"{text}, over {len(self.episodes)} episodes"
