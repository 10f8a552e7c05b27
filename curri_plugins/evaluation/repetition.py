"""Repetition that is reported whatever the baseline does."""


def is_repetitive(repetition: float, in_data: float = 0.0) -> bool:
    """Return whether answers loop: whether their repetition is more than halfway from the data's to 1.

    Args:
        repetition: The mean share of an answer's bigrams that occurred earlier in that answer.
        in_data: The same for the chosen responses, if there are any. Some tasks have right answers that repeat.
    """
    return repetition > (1 + in_data) / 2
