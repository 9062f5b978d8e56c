"""Peers and the connections between them. A module imports only from the lines below its own:

routes/                     who can be dialled, and ways to those who can't
node                        this peer, and its links
lanes, rpc                  bulk data; calls and mailboxes
link                        one other peer, and whether it is alive
connection                  a control connection
transport/                  from a stream to a sealed channel
host/, limits, pulse        sockets and threads; a node's bounds; its clock
access/                     keys, orders, and the gate
values                      users' values as bytes
wire                        messages, and contacts
address
identity
files, tasks
"""
