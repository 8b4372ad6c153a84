"""The stated limits on a job's size. Past one, the job is refused before anything is loaded."""

from pydantic import ByteSize

from sinklens.errors import SinklensError

LIMITS = {
    "n_samples": 4_096,
    "max_new_tokens": 131_072,
    "prompts x conditions x n_samples x max_new_tokens": 500_000_000,
    "a sweep's lengths x fillers x places x revisions": 1_000,
    "a sweep's prompts x lengths x fillers x places": 1_000_000,
    "the number of prompts whose filler is decoded": 5_000,
}
SAMPLES, NEW_TOKENS, GENERATED, DOSES, DOSED_PROMPTS, DECODED = LIMITS


def check_limit(what: str, size: int) -> None:
    if size > LIMITS[what]:
        raise SinklensError(
            f"{what[0].upper() + what[1:] if ' ' in what else what} is {size:,}, past the limit of "
            f"{LIMITS[what]:,}. Lower it, or split the work over several runs."
        )


def format_size(n_bytes: int) -> str:
    """Write a number of bytes as, for example, "6.0 GB"."""
    return ByteSize(n_bytes).human_readable(decimal=True, separator=" ")
