def relative_error(actual, expected):
    assert actual.shape == expected.shape
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm())
