/* Stands in for a library of NVIDIA's. */
__attribute__((visibility("default"))) int planted(void) { return 0; }
