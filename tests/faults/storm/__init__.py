"""The fault run: many sessions train on real processes while faults strike them.

| Module | Holds |
|---|---|
| `scenarios` | What trains, as `scripts` that must repeat a calm run and `teams` that count |
| `crews` | The processes in which the callers run. They report through `logbook` |
| `sites` | The stores and the replicas |
| `doors`, `outages` | Faults in requests and replies; kills, pauses and full stores |
| `audit` | Whether a team's gradients each counted as they should |
| `run` | One site's run, from its start to its findings |
"""
