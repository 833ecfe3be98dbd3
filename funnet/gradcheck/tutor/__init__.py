"""Why a gradient is wrong, once the engine has decided that it is."""
