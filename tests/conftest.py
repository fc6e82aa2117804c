import os
import signal

# Test workers run side by side, and a thread pool in each would only get in the others' way.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["SDL_VIDEODRIVER"] = "dummy"
os.environ["MPLBACKEND"] = "agg"
# Ray reads these on import. Without the second it binds to a public interface, and aims a socket outside to find it.
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
# With reports off it still posts once, to say so. This is no URL, so that fails before any lookup.
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "nowhere"
# A job that a shell puts in the background ignores Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)
