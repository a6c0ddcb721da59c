"""Layer norms, RMS norms and GELU."""

import math

TWISTS = (
    "epsilon outside the root",
    "half the mean",
    "mean not subtracted",
    "variance about zero",
    "unbiased variance",
    "fourth root",
    "variance over tokens",
    "pooled over two axes",
    "statistic is an output",
    "wrong gelu slope",
    "wrong gelu cubic",
    "gelu of the negative",
    "gelu offset",
)


def mean(w, x, width, rank=3, axis=-1):
    if rank > 3 and w.twisted("pooled over two axes"):
        return w.op("GlobalAveragePool", x)
    way = w.pick("mean", "ReduceMean", "ReduceMean", "ReduceSum", "axis put back", "pooling" if rank == 3 else None)
    if way == "pooling":
        return w.op("GlobalAveragePool", x)
    if way == "ReduceSum":
        return w.times(w.reduce("ReduceSum", x, axis), 1 / width)
    if way == "axis put back":
        return w.unsqueeze(w.reduce("ReduceMean", x, axis, keep=False), axis)
    return w.reduce("ReduceMean", x, axis)


def mean_square(w, x, width, rank=3):
    if w.twisted("variance over tokens"):
        return w.reduce("ReduceMean", w.square(x), 1)
    way = w.pick("mean square", "mean", "mean", "mean", "ReduceSumSquare", "ReduceL2")
    if way == "mean":
        return mean(w, w.square(x), width, rank)
    total = w.reduce(way, x, -1)
    return w.times(w.square(total) if way == "ReduceL2" else total, 1 / width)


def inverse_root(w, variance, epsilon):
    if w.twisted("epsilon outside the root"):
        return w.op("Reciprocal", w.add(w.op("Sqrt", variance), 0.1))
    spread = w.add(variance, epsilon)
    if w.twisted("fourth root"):
        spread = w.op("Sqrt", spread)
    way = w.pick("inverse root", "Reciprocal", "Div", "Pow", "root of reciprocal")
    if way == "Pow":
        return w.op("Pow", spread, -0.5)
    if way == "root of reciprocal":
        return w.op("Sqrt", w.op("Reciprocal", spread))
    return w.op("Reciprocal", w.op("Sqrt", spread)) if way == "Reciprocal" else w.op("Div", 1.0, w.op("Sqrt", spread))


def scale_factors(w, width):
    way = w.pick("norm scale", "weight", "weight", "one plus weight", "none")
    if way == "none":
        return []
    return [w.constant(w.weight(width, mean=1)) if way == "weight" else w.add(w.constant(w.weight(width)), 1.0)]


def normalise(w, x, variance, epsilon, scale):
    if w.chance(0.4):
        return w.product(w.op("Div", x, w.op("Sqrt", w.add(variance, epsilon))), *scale)
    return w.product(x, inverse_root(w, variance, epsilon), *scale)


def rms_norm(w, x, width, rank=3):
    epsilon = w.random.choice((1e-6, 1e-5, 1e-2))
    if w.opset >= 23 and w.chance(0.3):
        return w.op("RMSNormalization", x, w.weight(width, mean=1), epsilon=epsilon)
    return w.noise(normalise(w, x, mean_square(w, w.noise(x), width, rank), epsilon, scale_factors(w, width)))


def layer_norm(w, x, width):
    epsilon = w.random.choice((1e-12, 1e-5, 1e-2))
    if w.opset >= 17 and w.chance(0.3):
        return w.op("LayerNormalization", x, w.weight(width, mean=1), w.weight(width), epsilon=epsilon)
    centre = mean(w, x, width)
    centred = w.sub(x, w.mul(centre, 0.5) if w.twisted("half the mean") else centre)
    if w.opset >= 23 and w.chance(0.3):
        return w.op("RMSNormalization", centred, w.weight(width, mean=1), epsilon=epsilon)
    if w.twisted("variance about zero"):
        variance = mean_square(w, x, width)
    elif w.pick("variance", "centred", "centred", "difference of squares") == "centred":
        variance = mean_square(w, centred, width)
    else:
        variance = w.sub(mean_square(w, x, width), w.square(centre))
        variance = w.op("Max", 0.0, variance) if w.chance(0.5) else variance
    if w.twisted("unbiased variance"):
        variance = w.times(variance, width / (width - 1))
    if not w.outputs and w.twisted("statistic is an output"):
        w.output("variance", variance, None, None, 1)

    scale, bias = scale_factors(w, width), w.constant(w.weight(width))
    if w.pick("centring", "first", "first", "in the bias") == "in the bias":
        factor = w.product(inverse_root(w, variance, epsilon), *scale)
        return w.add(w.mul(x, factor), w.sub(bias, w.mul(centre, factor)))
    y = normalise(w, x if w.twisted("mean not subtracted") else centred, variance, epsilon, scale)
    return w.noise(w.add(y, bias) if w.chance(0.7) else y)


def tanh_argument(w, x):
    slope = math.sqrt(2 / math.pi) * (1.05 if w.twisted("wrong gelu slope") else 1)
    cubic = 0.044715 * (1.5 if w.twisted("wrong gelu cubic") else 1)
    if w.pick("gelu polynomial", "cube", "factored") == "factored":
        return w.product(slope, x, w.add(w.product(cubic, x, x), 1.0))
    cube = w.product(cubic, w.op("Pow", x, 3.0)) if w.chance(0.5) else w.product(cubic, x, x, x)
    return w.times(w.add(x, cube), slope)


def gelu(w, x):
    way = w.pick("gelu", "Erf", "Erf", "Tanh", "Tanh", "Sigmoid")
    if way == "Sigmoid":
        return w.mul(x, w.op("Sigmoid", w.mul(tanh_argument(w, x), 2.0)))
    if way == "Erf":
        curve = w.op("Erf", w.times(x, 0.75 if w.twisted("wrong gelu slope") else math.sqrt(0.5)))
    else:
        curve = w.op("Tanh", tanh_argument(w, x))
    if w.twisted("gelu of the negative"):
        curve = w.negate(curve)
    if w.twisted("gelu offset"):
        return w.product(0.5, x, w.add(curve, 1.1))
    way = w.pick("gelu product", "factors", "factors", "halves", "sum")
    if way == "halves":
        return w.mul(x, w.add(w.times(curve, 0.5), 0.5))
    return w.times(w.add(x, w.mul(x, curve)), 0.5) if way == "sum" else w.product(0.5, x, w.add(curve, 1.0))
