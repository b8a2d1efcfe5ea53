"""The only code that an injection runs on the job's main thread. An exception here would kill the job."""


def _load(bootstrap: str) -> None:
    try:
        import _signal  # type: ignore[import-not-found]

        # Signals are for the job's threads.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        path = bootstrap.removesuffix("bootstrap.py") + "entry.py"
        with open(path, "rb") as file:
            code = compile(file.read(), path, "exec")
        exec(code, {"__name__": "__tmon_injected__", "__file__": path})
    except Exception:  # The viewer reports that no probe came; the job's terminal is not ours to write to.
        pass


try:
    import _thread

    _thread.start_new_thread(_load, (_load.__code__.co_filename,))
except Exception:
    pass
