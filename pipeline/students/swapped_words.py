"""The words whose order a task's rows ask about. It needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations

from logitbank.pipeline.data.rows import Row
from logitbank.pipeline.portable.words import words_of

MANY_IMAGES = 5

Words = tuple[str, ...]


def swapped_words(rows: Sequence[Row]) -> list[str]:
    """The words that change places between two questions whose meanings the order may set apart.

    A word that goes with one image alone, such as a case number, is no part of the comparison.
    """
    words = {question: words_of(question) for question in {row.question for row in rows}}
    uses = {(word, row.image_key) for row in rows for word in words[row.question]}
    images = Counter(word for word, _ in uses)
    # By the sorted words, then by the words in their order, then by the image.
    answers: dict[Words, dict[Words, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        order = tuple(word for word in words[row.question] if images[word] > 1)
        answers[tuple(sorted(order))][order][row.image_key] = row.answer
    swapped: set[str] = set()
    for orders in answers.values():
        for one, other in combinations(orders, 2):
            if _may_differ(one, other, orders):
                swapped.update(one[place] for place in _changed_places(one, other))
    return sorted(swapped)


def _may_differ(one: Words, other: Words, answers: Mapping[Words, Mapping[str, str]]) -> bool:
    """Whether two orders may mean different things, from each one's answers by image.

    An image that is asked both settles it. Without one, both must be common, and must not differ
    by one moved phrase, as "in what plane is it" and "what plane is it in" do.
    """
    if shared := answers[one].keys() & answers[other].keys():
        return any(answers[one][image] != answers[other][image] for image in shared)
    if min(len(answers[one]), len(answers[other])) < MANY_IMAGES:
        return False
    first, *_, last = _changed_places(one, other)
    before, after = one[first : last + 1], other[first : last + 1]
    return all(before[cut:] + before[:cut] != after for cut in range(len(before)))


def _changed_places(one: Words, other: Words) -> list[int]:
    return [place for place, word in enumerate(one) if word != other[place]]
