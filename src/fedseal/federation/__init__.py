"""A federation under any scheme: the contract, the messages, one server and one client.

`Scheme` is what a scheme implements. `Server` and `Client` run its two halves. A driver for a
framework such as Flower works through an `Exchange` on the server, and a `ClientLoop` on a client.
"""
