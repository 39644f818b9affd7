"""`build`, and its resume."""

import pytest
from support.power.rows import NUMPY, assert_alone, assert_sound, row

import memmapdict as md
from memmapdict.container import draft


class Samples:
    """A data set that notes which samples it was asked for."""

    def __init__(self, schema, length):
        self.schema, self.length, self.asked = schema, length, set()

    def __len__(self):
        return self.length

    def __getitem__(self, number):
        if number >= self.length:
            raise IndexError(number)
        self.asked.add(number)
        return row(self.schema, number)


class Builds:
    """It is stopped once, after a flush, and then resumed."""

    def __init__(self, schema, codec=None, sized=True):
        self.schema, self.codec, self.sized = schema, codec, sized

    def build(self, path, samples):
        dataset = samples if self.sized else (samples[number] for number in range(len(samples)))
        return md.build(path, dataset, codec=self.codec, progress=False, **NUMPY)

    def stopped_at(self, path, stop):
        class Stopping(Samples):
            def __getitem__(self, number):
                if number == stop:
                    raise InterruptedError
                return super().__getitem__(number)

        with pytest.raises(InterruptedError):
            self.build(path, Stopping(self.schema, 120))

    def write(self, path):
        draft._FLUSH_SECONDS = 0
        self.stopped_at(path, 40)
        yield 40
        draft._FLUSH_SECONDS = 3600
        self.stopped_at(path, 80)
        yield 40
        self.build(path, Samples(self.schema, 120))
        yield 120

    def check(self, path, before, after, rng):
        try:
            md.open(path, **NUMPY)
        except (md.FormatError, FileNotFoundError) as error:
            assert before != 120
            assert not path.exists() or "md.build has not finished" in str(error)
            self.build(path, samples := Samples(self.schema, 120)).close()
            if before and self.sized:  # a few are read again, to see that it is the same data set
                assert len(samples.asked & set(range(before))) < before // 2
        assert_sound(path, self.schema, range(120))
        assert_alone(path)
