"""The operations that layers are written with. Each runs on XLA, and some also on a native kernel."""
