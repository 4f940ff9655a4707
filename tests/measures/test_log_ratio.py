import mpmath
import numpy as np

from jaxbounds.measures import log_ratio


def test_it_is_within_four_eps_at_every_size_and_near_one(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    y, far = np.exp2(rng.uniform(info.minexp + 2, info.maxexp - 3, (2, 3000)))
    x = np.concatenate([far[:1000], y[1000:] * rng.uniform(0.4, 2, 2000)])
    x[2000:] = y[2000:] * (1 + rng.uniform(-0.9, 1, 1000) ** 9)
    x, y = np.append(x, [1, info.tiny]).astype(dtype), np.append(y, [info.tiny, 1]).astype(dtype)
    with mpmath.workdps(50):
        exact = [
            float(mpmath.log(mpmath.mpf(float(a)) / float(b))) for a, b in zip(x, y, strict=True)
        ]
    np.testing.assert_allclose(log_ratio(x, y), exact, rtol=4 * info.eps, atol=0)


def test_zero_gives_zero_and_nan_stays():
    found = log_ratio(np.float32([0, -0.0, np.nan, 1]), np.float32([1, 1, 1, np.nan]))
    np.testing.assert_array_equal(found, [0, 0, np.nan, np.nan])
