"""Replicas of the model behind one engine: one on the engine's own thread, or a pool of them.

In a pool, each replica's steps are planned and delivered in a scheduler process of its own, on
copies of the requests. The driver keeps the requests themselves and all that outlives a failure.
"""
