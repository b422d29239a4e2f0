"""Writing proofs. The engines leave notes in a `journal`, and the `prover` turns them into steps that check.

None of this is trusted: a fault here can cost a certificate, but cannot make a false one pass.
"""
