"""Sessions: their settings, their events, and the state that follows from those. No HTTP."""
