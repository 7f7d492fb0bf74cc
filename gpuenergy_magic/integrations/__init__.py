"""Callbacks for training frameworks. Each imports its framework, and none is a dependency."""
