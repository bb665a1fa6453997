"""The server. `app` handles HTTP and calls the `job_manager`, which sends jobs to a `worker`.

`local` runs the three in one process, and `cluster` runs each as a Ray Serve deployment.
`lifecycle` starts and stops either.
"""
