"""Solvers for narrow groups, where each pixel is used too little to fill a matrix tile."""
