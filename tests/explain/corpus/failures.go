// As failures.c, in Go.
package main

import "os"

type Peer struct{ port int }

type Session struct {
	id      int
	peer    *Peer
	slot    int
	workers int
	done    func()
}

var sink int
var slots = []int{1, 2, 3}

//go:noinline
func innocentOpen(s *Session) { s.peer, s.slot, s.workers, s.done = &Peer{80}, 1, 2, func() {} }

//go:noinline
func innocentTouch(s *Session) { s.id++; sink = s.slot + s.workers }

//go:noinline
func hangUp(s *Session) { s.peer = nil }

//go:noinline
func misplace(s *Session) { s.slot = 12 }

//go:noinline
func dismiss(s *Session) { s.workers = 0 }

//go:noinline
func forget(s *Session) { s.done = nil }

//go:noinline
func finish(s *Session) { sink = s.peer.port + slots[s.slot] + s.id/s.workers; s.done() }

func main() {
	causes := map[string]func(*Session){
		"nil_pointer": hangUp, "index_out_of_range": misplace, "zero_divisor": dismiss, "nil_function": forget,
	}
	session, queue := &Session{}, make(chan Session, 1)
	innocentOpen(session)
	go func() { causes[os.Args[1]](session); queue <- *session }()
	received := <-queue
	innocentTouch(&received)
	finish(&received)
}
