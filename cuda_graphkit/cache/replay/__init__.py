"""What a replay does: feed inputs, launch, copy outputs, build the result, store effects."""
