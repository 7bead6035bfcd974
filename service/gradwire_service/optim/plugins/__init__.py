"""Rules, schedules and aggregators that the operator adds from files of their own."""
