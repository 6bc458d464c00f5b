"""The exception whose message is meant for users."""


class HrldetError(Exception):
    """Bad input or set-up. The message says what was found, what was expected and what to do.

    `suggestion` holds the last of those, for an error whose parts a caller shows separately.
    """

    def __init__(self, problem: str, suggestion: str = "") -> None:
        super().__init__(f"{problem}: {suggestion}" if suggestion else problem)
        self.problem, self.suggestion = problem, suggestion
