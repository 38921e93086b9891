"""Hooks on operators and Functions. They emit call records, and judge nothing."""
