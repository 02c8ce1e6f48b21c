"""Collects plausible wrong answers, each with words that its hint must contain."""

WRONG = []


def wrong(exercise, hint):
    def register(fn):
        WRONG.append((exercise, fn, hint))
        return fn

    return register


def variants(exercise, **hints):
    """For a function whose last argument names the mistake to make."""

    def register(fn):
        for mistake, hint in hints.items():

            def answer(*args, mistake=mistake):
                return fn(*args, mistake)

            answer.__name__ = mistake
            WRONG.append((exercise, answer, hint))

    return register
