"""JSON with one or two values replaced or removed."""

import json

from hypothesis import strategies as st

JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


@st.composite
def mutants(draw, text):
    mutant = json.loads(text)
    for _ in range(draw(st.integers(1, 2))):
        target = mutant or {"empty": None}
        while True:
            key = draw(st.sampled_from(list(target) if isinstance(target, dict) else range(len(target))))
            if not (isinstance(target[key], dict | list) and target[key] and draw(st.integers(0, 9))):
                break
            target = target[key]
        target[key] = draw(JSON)
        if draw(st.integers(0, 4)) == 4:
            del target[key]
    return mutant
