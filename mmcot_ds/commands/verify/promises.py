"""Words a failure so that it names the promise of docs/determinism.md that it breaks."""

SAME_DRAWS = "promise 1 (same draws)"
ON_POLICY = "promise 2 (truly on-policy)"
SUM_SEMANTICS = "promise 3 (SUM semantics)"
SAME_RUN = "promise 5 (same run)"


def broken(promise: str, update: int, fault: str) -> str:
    """Returns the line of the report for a fault in one update."""
    return f"{promise} is broken: in update {update}, {fault}"
