"""A progress bar that leaves the host process's state unchanged."""

from tqdm import std, tqdm


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """Starts no monitor thread, and takes only the thread half of tqdm's lock.

    The other half fixes multiprocessing's start method, and leaks if a signal ends the process.
    """

    monitor_interval = 0
    _lock = vars(std)["TqdmDefaultWriteLock"].th_lock
