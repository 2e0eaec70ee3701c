"""Models that are no neural networks: trees and support vector machines."""
