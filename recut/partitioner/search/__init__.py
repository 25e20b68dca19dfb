"""The search for a plan: min-cuts give each segment a menu, and a chain of menus gives the step's frontier."""
