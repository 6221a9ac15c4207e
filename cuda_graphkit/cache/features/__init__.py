"""Optional features, each of which a reader of the core can ignore.

Breaks, autograd, overlap, audits and the check of extensions take part in a warm-up or a capture, through
`capture.feature.Feature`. Buckets, numbers and submodules wrap whole calls instead.
"""
