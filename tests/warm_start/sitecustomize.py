import stand_in

stand_in.hand_over()
