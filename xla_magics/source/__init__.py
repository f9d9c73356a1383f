"""Reads and rewrites the user's code, as syntax trees and as bytecode."""
