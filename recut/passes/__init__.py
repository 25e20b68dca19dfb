"""The passes over FX graphs: from Dynamo's graph to the planner's, and from a plan back to forward and backward."""
