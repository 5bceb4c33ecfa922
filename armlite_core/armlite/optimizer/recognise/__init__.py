"""Rules that find one layer where a model spells it out in several."""
