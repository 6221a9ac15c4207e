"""The steps of a replay: copy in, launch, copy out, build the result and store the effects."""
