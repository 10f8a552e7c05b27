"""From a recipe, which is the settings of `trl dpo` and ours, to data, callbacks and a trainer."""
