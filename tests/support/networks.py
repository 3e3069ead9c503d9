"""Seeded random networks: chains of every kind of node, and residual blocks."""

from sketches import Sketch


class Chain:
    """Each method takes a tensor [1, C, H, W] and gives another. `has_shaders` allows what takes seconds to compile."""

    def __init__(self, dtype, seed, *, has_shaders=True):
        self.s, self.has_shaders = Sketch(dtype, seed), has_shaders

    def pick(self, *choices):
        return choices[self.s.random.integers(len(choices))]

    def shape(self, x):
        return self.s.reals[x].shape

    def conv(self, x, filters=None, stride=None):
        s, channels = self.s, self.shape(x)[1]
        group = 1 if filters else self.pick(1, 1, channels)
        kernel, dilation = (self.pick(1, 3), self.pick(1, 3, 3)), self.pick(1, 1, 1, 2)
        stride = stride or (1 if dilation > 1 else self.pick(1, 1, 2))
        filters = filters or (channels * self.pick(1, 1, 2) if group > 1 else self.pick(3, 4, 8))
        weights = s.constant(filters, channels // group, *kernel, scale=self.pick(1 / 256, 1 / 300, 1 / 777))
        pads = [size // 2 * dilation for size in kernel] * 2
        geometry = {"group": group, "pads": pads, "strides": [stride] * 2, "dilations": [dilation] * 2}
        return s.node("Conv", x, weights, s.bias(filters, x, weights), **geometry)

    def activation(self, x):
        op, attributes = self.pick(
            *[("Relu", {})] * 3,
            ("Clip", {"min": 0, "max": 6}),
            ("Clip", {"min": -0.5, "max": 2}),
            ("LeakyRelu", {"alpha": 0.1}),
            *((op, {}) for op in ("Tanh", "Sigmoid", "Erf")),
        )
        return self.s.node(op, x, like=self.pick(x, None), **attributes)

    def residual(self, x):
        channels = self.shape(x)[1]
        y = self.conv(self.s.node("Relu", self.conv(x, 4, 1)), channels, 1)
        return self.s.node(self.pick("Add", "Add", "Sub"), *self.pick((x, y), (y, x)))

    def pool(self, x):
        size = [min(self.pick(2, 3), each) for each in self.shape(x)[2:]]
        op, strides = self.pick("MaxPool", "AveragePool"), [self.pick(1, 2)] * 2
        return self.s.node(op, x, like=self.pick(x, x, None), kernel_shape=size, strides=strides)

    def move(self, x):
        s, (_, channels, height, width) = self.s, self.shape(x)
        return self.pick(
            lambda: s.node("Transpose", x, like=self.pick(x, None), perm=[0, *map(int, s.random.permutation(3) + 1)]),
            lambda: s.node("Reshape", x, like=x, shape=[1, channels, width, height]),
            lambda: s.node("Concat", x, self.conv(x, 2, 1), axis=1),
            lambda: s.node("Requantize", x),
        )()

    def arithmetic(self, x):
        s = self.s
        return self.pick(
            lambda: s.node(self.pick("Add", "Sub", "Mul"), x, s.constant(self.shape(x)[1], 1, 1, scale=0.01)),
            lambda: s.node("Mul", x, s.node("Tanh", x)),
        )()

    def head(self, x):
        s = self.s
        x = self.pick(lambda: s.node("GlobalAveragePool", x), lambda: s.node("Relu", x))()
        x = s.node("Reshape", x, like=x, shape=[1, -1])
        weights = s.constant(10, self.shape(x)[1], scale=1 / 500)
        x = s.node("Gemm", x, weights, s.bias(10, x, weights), transB=1)
        return s.node("Softmax", x) if self.has_shaders and self.pick(0, 0, 1) else x

    def graph(self, length=6):
        links = [self.conv, self.conv, self.activation, self.residual, self.pool, self.move]
        x = self.s.input(1, 3, 12, 14)
        for _ in range(length):
            x = self.pick(*links, *[self.arithmetic] * self.has_shaders)(x)
        return self.s.graph(self.head(x) if self.pick(0, 1) else x, tolerance=0)
