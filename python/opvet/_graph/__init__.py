"""The backward graph: traces what autograd really runs, and lets one inspect and rerun it."""
