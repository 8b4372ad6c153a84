"""The further fillers of arc.toml. A longer one goes on from a shorter one of its kind."""

from sinklens import Condition, Filler

breaks_16 = Condition("breaks_16", Filler("\n", 16))
breaks_256 = Condition("breaks_256", Filler("\n", 256))
stops_16 = Condition("stops_16", Filler(".", 16))
stops_64 = Condition("stops_64", Filler(".", 64))
random_1 = Condition("random_1", Filler(kind="random", n_tokens=16, seed=1))
random_2 = Condition("random_2", Filler(kind="random", n_tokens=16, seed=2))
