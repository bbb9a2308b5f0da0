"""The buffers that all the blocks of a pass share, and the rows that go in and come out of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from strata.device.device import Device, room
from strata.device.plan import Argument, Arguments, Buffer, Kernel, Launch, Place, bundled
from strata.device.target import Target
from strata.kernels.sizes import BLOCK, MAX_TEAMS, ROW_COUNT, ROW_SLOT, ROW_WORDS, UNWANTED
from strata.model.ops.linear import Jobs, Projection
from strata.model.ops.repack import rounded_up
from strata.model.ops.tiling import MAX_NARROW, activation_bytes
from strata.model.ops.variants import panel_rows

_GPU_TEAMS, _MANY_UNITS = 4, 1 << 14
_CPU_STEP = 32
# Past this, a second write costs less than putting the rows behind their header.
_STAGED_BYTES = 64 << 10
NO_ENCODINGS: Arguments = dict(floats=None, float_panel=UNWANTED, int8s=None, int8_panel=UNWANTED)


class Workspace:
    """A pass's scratch memory. An upload fills `rows`, which describes the pass, and `hidden`, its padded rows."""

    def __init__(self, target: Target, row_width: int, max_rows: int) -> None:
        self.target, self.row_width = target, row_width
        self.table_width, self._max_rows = 0, max_rows
        self.teams_per_group = _GPU_TEAMS if target.is_gpu else 1
        # A GPU wants many small pieces of a row, and a CPU few large ones.
        self.step = 1 if target.is_gpu else _CPU_STEP
        self._stride = rounded_up(row_width, BLOCK)
        self._header_words = rounded_up(1 + ROW_WORDS * max_rows, BLOCK)
        self._staging = np.zeros(self._header_words + max_rows * self._stride, np.int32)
        self.rows = Buffer(self._staging.nbytes)
        self.hidden = self.rows.at(4 * self._header_words)
        self._scratch: dict[str, Buffer] = defaultdict(lambda: Buffer(0))
        self._arrived: Buffer | None = None

    @property
    def buffers(self) -> list[Buffer]:
        return [self.rows, *self._scratch.values()]

    @property
    def sizes(self) -> dict[str, int]:
        """What each buffer takes on a device, by name."""
        return dict(zip(["rows", *self._scratch], map(room, self.buffers), strict=True))

    def scratch(self, name: str, num_bytes: int) -> Buffer:
        """The buffer of that name, grown to the largest size asked for. Every plan must be built before any loads."""
        buffer = self._scratch[name]
        assert not buffer.address
        buffer.num_bytes = max(buffer.num_bytes, num_bytes)
        return buffer

    def table_rows(self, table_width: int) -> Place:
        """Where `upload` puts the last `table_width` values of each row. Asking for this makes it expect them."""
        self.table_width = table_width
        return self.scratch("table rows", 4 * self._max_rows * rounded_up(table_width, BLOCK)).at(0)

    def arrival(self, width: int, num_values: int) -> Iterator[Launch]:
        """What must begin a plan whose rows come as embeddings of `num_values`. Ask after building the rest of it.

        A GPU copies the embeddings into the streams itself, since the host would keep it waiting.
        """
        stride, kernel = num_values + self.table_width, Kernel.of("arrival.repeat")
        is_whole = num_values % BLOCK == self.table_width % BLOCK == 0
        if self.target.is_gpu and stride < self.row_width and is_whole:
            # The streams' gates make this buffer large enough already.
            self._arrived = x = self.scratch("products", 4 * width * stride)
            repeat = partial(self.stepped, kernel, width, rows=self.rows, x_stride=stride)
            yield repeat(num_values, x=x, length=num_values, y=self.hidden, count=self.row_width // num_values)
            if length := self.table_width:
                yield repeat(length, x=x.at(4 * num_values), length=length, y=self.table_rows(length), count=1)

    def independent(self, kernel: Kernel, num_units: int, /, **arguments: Argument) -> Launch:
        """A launch of at least `num_units` teams that work alone."""
        # A GPU starts groups at a limited rate.
        num_teams = MAX_TEAMS if self.target.is_gpu and num_units > _MANY_UNITS else self.teams_per_group
        return Launch(kernel, -(-num_units // num_teams), num_teams, arguments)

    def grouped(self, kernel: Kernel, num_groups: int, /, **arguments: Argument) -> Launch:
        """A launch whose groups have as many teams as the target allows."""
        return Launch(kernel, num_groups, MAX_TEAMS if self.target.is_gpu else 1, arguments)

    def stepped(self, kernel: Kernel, width: int, row_length: int, /, **arguments: Argument) -> Launch:
        """A launch whose teams take `self.step` blocks of a row each."""
        return self.independent(kernel, width * -(-row_length // (BLOCK * self.step)), **arguments)

    def together(self, width: int, launches: Iterable[Launch]) -> list[Launch]:
        """Independent launches, as one where each would leave most of a GPU idle."""
        parts = [*launches]
        # Only a kernel that was made for more teams than the usual most can take them.
        is_alike = len({part.num_teams > MAX_TEAMS for part in parts}) == 1
        return [bundled(parts)] if self.target.is_gpu and width <= MAX_NARROW and is_alike else parts

    def encodings(self, width: int, *projections: Projection, name: str = "input") -> Arguments:
        """Where a kernel that feeds the projections writes, in each encoding that they take."""
        arguments = dict(NO_ENCODINGS)
        for encoding, out, panel in (("f32", "floats", "float_panel"), ("int8", "int8s", "int8_panel")):
            if any(encoding in projection.encodings for projection in projections):
                num_bytes = activation_bytes(encoding, width, projections[0].row_length)
                arguments[out] = self.scratch(f"{encoding} {name}", num_bytes)
                arguments[panel] = panel_rows(self.target, encoding, width)
        return arguments

    def encode(
        self,
        function: str,
        width: int,
        x: Place,
        x_stride: int,
        projection: Projection,
        rows: Buffer | None = None,
        name: str = "input",
    ) -> Iterator[Launch]:
        """Make a `function` of `x` the projection's input, for as many rows as `rows` counts; by default the pass's."""
        length, out = projection.row_length, self.encodings(width, projection, name=name)
        kernel, rows = Kernel.of("activations.encode", function=function), rows or self.rows
        sizes = dict(x_stride=x_stride, num_blocks=-(-length // BLOCK), step=self.step)
        yield self.stepped(kernel, width, length, rows=rows, x=x, **sizes, **out)

    def products(self, projection: Projection, width: int, name: str = "products") -> Place:
        """Room for a projection's result."""
        return self.scratch(name, 4 * width * projection.num_outputs).at(0)

    def multiply(self, projection: Projection, width: int, y: Place) -> list[Launch]:
        """Multiply what was written to `encodings`. The result replaces `y`, or is added to it if that is `hidden`."""
        return self.together(width, self.multiply_each(projection, width, y))

    def multiply_each(self, projection: Projection, width: int, y: Place, name: str = "input") -> Iterator[Launch]:
        """The same, with a launch for each matrix."""
        for matrix, place in projection.placed(y):
            x, stride = self._scratch[f"{matrix.encoding} {name}"], projection.num_outputs
            yield matrix.launch(self.rows, width, x, place, stride, y == self.hidden, projection.num_splits)

    def multiply_routed(self, projection: Projection, jobs: Jobs, y: Place, by_row: bool) -> Iterator[Launch]:
        for matrix, place in projection.placed(y):
            x = self._scratch[f"{matrix.encoding} input"]
            yield matrix.routed_launch(jobs, x, place, projection.num_outputs, by_row)

    def describe(self, device: Device, places: np.ndarray) -> None:
        """Upload a pass without its rows' values. `places` has ROW_WORDS for each row, from its slot on."""
        device.write(self.rows, self._staging[: self._stage_header(len(places), places)])

    def upload(self, device: Device, rows: np.ndarray, places: np.ndarray | None = None) -> None:
        """A pass without attention or state needs no `places`.

        Rows as narrow as one stream, which embeddings are, are copied into every stream.
        """
        count = len(rows)
        num_words, is_as_held = self._stage_header(count, places), rows.shape[1] == self._stride
        is_long = 4 * self._header_words + rows.nbytes > _STAGED_BYTES
        if self._arrived or (is_as_held and is_long and not self.table_width):
            device.write(self.rows, self._staging[:num_words])
            device.write(self._arrived or self.hidden, np.ascontiguousarray(rows, np.float32))
            return
        if self.table_width:
            table_rows = np.zeros((count, rounded_up(self.table_width, BLOCK)), np.float32)
            rows, table_rows[:, : self.table_width] = rows[:, : -self.table_width], rows[:, -self.table_width :]
            device.write(self._scratch["table rows"], table_rows)
        staging = self._staging[: self._header_words + count * self._stride]
        hidden = staging[self._header_words :].view(np.float32).reshape(count, -1)[:, : self.row_width]
        hidden.reshape(count, -1, rows.shape[1])[:] = rows[:, None]
        device.write(self.rows, staging)

    def download(self, device: Device, start: int, stop: int) -> np.ndarray:
        """Hidden rows [start, stop), once the pass is over."""
        rows = np.empty((stop - start, self._stride), np.float32)
        return device.read(self.hidden.at(4 * start * self._stride), rows)[:, : self.row_width]

    def _stage_header(self, count: int, places: np.ndarray | None) -> int:
        """Returns its number of words."""
        self._staging[ROW_COUNT], num_words = count, ROW_SLOT + (0 if places is None else places.size)
        if places is not None:
            self._staging[ROW_SLOT:num_words] = places.ravel()
        return num_words
