"""Replays calls that need the host part of the way through: to read a value, or to call a marked function.

Such a place is a *break*. A capture cannot wait for the device, so it ends one segment there and begins the
next, and gives the function the value that the warm-up saw. That value is one more guard, which a replay can
test only once it has got that far. An entry therefore covers one *path* through the function.

When a replay meets another value, it stops with a *fork*: all that is needed to finish the call in another
way, without doing any device work twice. cache/branch.py continues it in an entry for the other path, or else
*resumes* it: the function runs again with its device work dropped up to the fork, and goes on eagerly.

path.py describes the breaks. Each kind of run answers them in its own way: warm_up.py, probe.py, capture.py,
replay.py and resume.py.
"""
