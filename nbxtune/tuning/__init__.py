"""`sweep`, `certify` and `plan`, as the main process runs them. `worker/` is what runs beside a card."""
