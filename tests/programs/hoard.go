// Holds 200 MiB, in a program with no C library and no unwind tables.
package main

var kept [][]byte

//go:noinline
func hoard() {
	block := make([]byte, 1<<20)
	for at := range block {
		block[at] = 1
	}
	kept = append(kept, block)
}

func main() {
	for range 200 {
		hoard()
	}
}
