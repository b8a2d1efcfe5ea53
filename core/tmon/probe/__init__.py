"""All that runs inside the job. It needs only the standard library, torch and Triton."""
