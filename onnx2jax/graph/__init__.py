"""The graph that every frontend builds, the rules of its nodes, and analyses of both."""
