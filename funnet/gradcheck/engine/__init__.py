"""Whether a gradient is right. Nothing here knows a layer or a framework: it sees functions of arrays."""
