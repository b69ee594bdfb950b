"""From pose hypotheses to refined, verified poses."""
