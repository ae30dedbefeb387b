"""The stages after ``load``: ``find`` gives an audit, the audit is written, and ``train`` learns from it."""
