path: intfloat/e5-small-v2
